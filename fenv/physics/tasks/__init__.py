"""Tasks on `fenv.physics.MuJoCo`. Each is one file that uses only public names, so it can be copied and changed."""
