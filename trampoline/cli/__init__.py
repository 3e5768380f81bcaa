"""The command line, and the steps from it to exec. Only this folder imports click."""
