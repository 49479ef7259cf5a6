"""`check_env` tests an env, and `doctor` a machine."""
