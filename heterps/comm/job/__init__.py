"""The ranks of a job: who they are, how they are linked, and how long they wait for each other."""
