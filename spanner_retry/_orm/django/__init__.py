"""The binding for Django."""
