"""One object for each back end. To add one, subclass `base.Device` and list it in `registry.DEVICES`."""
