"""One folder for each library, behind the protocol in base/library.py. The core never imports them by name."""
