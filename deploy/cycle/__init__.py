"""One block's call: guard, replay, record, check and fall back."""
