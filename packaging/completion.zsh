#compdef weft
# The words come from weft's own help, so they are never out of date.
if ((CURRENT == 2)); then
    compadd -- ${(f)"$($words[1] --help | awk '/^  / { print $1 }')"}
elif [[ $PREFIX == -* ]]; then
    compadd -- ${(f)"$($words[1] $words[2] --help 2>/dev/null | awk '/^  --/ { print $1 }')"}
else
    ((CURRENT == 3)) && compadd -- ${(f)"$($words[1] list 2>/dev/null | awk '{ print $1 }')"}
    _files
fi
