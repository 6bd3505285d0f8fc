"""Stage 7: runs each step on the best plan so far, and climbs the ladder when a trial fails."""
