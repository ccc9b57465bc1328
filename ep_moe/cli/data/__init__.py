"""From a user's files to samples: `sources` reads records, `records` interprets them, and `replies` lays out chats."""
