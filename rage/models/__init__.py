"""The decoder and the world model, with their configs, loaders and sharding rules."""
