"""What a run did: its record, its times, and the words for both."""
