"""The dispatcher interface, device capabilities and the back ends."""
