"""Rules that the scheduler, requests and batches share. They read no clock, and do no I/O."""
