"""The stream with a GPU's buffers and a GPU's cut."""
