"""Everything that spermflow keeps. docs/store.md describes the layout."""
