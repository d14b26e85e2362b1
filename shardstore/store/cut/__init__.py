"""Samples that are cut from stored samples: windows, patches and packed rows."""
