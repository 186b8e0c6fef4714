"""`vkattn check`: every kernel that a device supports, on small ragged problems, against float64."""
