"""Decides whether a recording may be replayed: the guard, the trust rules and the check against eager."""
