"""`--auto`: finds the hot statements of undecorated code, and compiles them where that pays."""
