"""The CPU kernel along an axis: rows form bands, bands are cut into panels, and panels stepped."""
