"""Who sends, reduces and keeps what, and where it lies. Pure data: there is no MPI here."""
