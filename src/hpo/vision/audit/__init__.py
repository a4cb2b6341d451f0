"""`hpo audit`: finds wrong labels, copies and outliers among labelled images."""
