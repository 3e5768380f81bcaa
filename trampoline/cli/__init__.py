"""The command line. Only this directory imports click."""
