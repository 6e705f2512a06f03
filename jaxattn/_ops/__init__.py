"""The attention functions: each checks its arguments and hands the call to a `Dispatch`."""
