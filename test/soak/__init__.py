"""Every feature at once, for a long time, under DDL, restarts and kills."""
