"""Population dynamics of single cells: growth, lineages, fates and AnnData annotation."""
