# This launcher runs each job in a process on this machine, sweep.parallel of them at once. See trainer/cli/plugins.
_target_: hydra_plugins.tether.ProcessLauncher
