"""What the commands are built from.

preparing          from the options to Settings
output_guard       which outputs are refused
report_files       old reports say undecided while a run is on
replaying          the options that a replay runs with, and a file's report
anonymizing        a capture without names
node_reports       the reports in a file of `merge` or --baseline
merge_paths        which files in a directory `merge` reads
fleet_report       from the command line to a published fleet report
gating             from the gating options to a Gate
cluster_progress   what `cluster` says while it runs
node_config        what `cluster` must know of the nodes' config
"""
