"""Finds faster schedules than the rules give, by trying them."""
