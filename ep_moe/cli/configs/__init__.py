"""Reading a layer's config from TOML, or from a model's `config.json`."""
