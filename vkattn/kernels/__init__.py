"""One typed launcher per shader."""
