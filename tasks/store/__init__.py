"""Everything that spermflow keeps. docs/operations/store.md describes the layout."""
