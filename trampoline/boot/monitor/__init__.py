"""What a rank tells its supervisor while the program runs: its progress, its stack and where its time goes."""
