"""SGLang imports every module of this package, and registers the processors that they define."""
