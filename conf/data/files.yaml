# A source file and a target file.
defaults: [base/tables, _self_]
kind: files
source: ???  # a file, or noise
target: ???
