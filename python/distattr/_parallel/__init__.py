"""Runs a rank's program under PyTorch. All that depends on sharding is decided by the command; docs/lowering.md has the contract."""
