"""Jobs of several processes: start-up, agreement, stops, stalls and the launcher."""
