"""The default transport within one machine: rows stream through peer memory while the GEMMs run."""
