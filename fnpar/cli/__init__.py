"""The commands, the TOML config, and building objects from it."""
