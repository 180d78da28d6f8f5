"""What generates the pages of the site that `make docs` builds."""
