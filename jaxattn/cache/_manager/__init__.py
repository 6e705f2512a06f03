"""The host side of a managed cache. Nothing here enters a trace."""
