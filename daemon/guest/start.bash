# As BASH_ENV, this holds a bash that has started until its request comes. Only then does bash open the script.
# The instructions on descriptor 3 are code that sets the folder, the arguments and what else differs between runs.
blitz_last=$_
printf w >&3
IFS= read -r -N 16777216 -u 3 blitz_instructions
exec 3<&-
eval "$blitz_instructions"
unset BASH_ENV OLDPWD blitz_instructions
export OLDPWD
SECONDS=0
blitz_end() {
    unset blitz_last
    unset -f blitz_end
}
# Its argument puts `$_` back.
blitz_end "$blitz_last"
