"""cuDNN's graph API: `graph` joins the kinds of node, and `plan` runs what it builds."""
