"""What serves the page and the switch."""
