"""A payments service: a web worker and a relay. `make service` runs it on the emulator."""
