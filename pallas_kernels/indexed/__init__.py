"""DeepSeek's indexer: scores every key of a token, and lists the best."""
