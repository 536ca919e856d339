"""The device mesh, sharding rules and hosts."""
