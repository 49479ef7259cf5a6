"""`check_env` tests an env, `doctor` tests a machine, and `describe_devices` says where both run."""
