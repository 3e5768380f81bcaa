"""From what is known of the ranks to words for the user. Nothing here does I/O."""
