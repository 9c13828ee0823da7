"""The options, declared once, and everything made from them."""
