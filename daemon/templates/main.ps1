# Greets its arguments.
$who = if ($args) { $args -join " " } else { "world" }
Write-Output "Hello, $who"
