"""What the transports launch: records, waves, and writes to the peers' memory."""
