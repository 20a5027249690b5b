"""What the targets that stand on TVM share."""
