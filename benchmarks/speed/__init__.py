"""Time, memory and latency, each measured against its bar."""
