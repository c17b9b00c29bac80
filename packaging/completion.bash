# The words come from weft's own help, so they are never out of date. Anything else completes as a file.
_weft() {
    local weft=$1 word=$2 previous=$3 command=${COMP_WORDS[1]} words choice
    if ((COMP_CWORD == 1)); then
        words=$("$weft" --help | awk '/^  / { print $1 }')
    elif [[ $word == -* ]]; then
        words=$("$weft" "$command" --help 2>/dev/null | awk '/^  --/ { print $1 }')
    elif [[ $previous == --* ]]; then
        words=$("$weft" "$command" --help 2>/dev/null | awk -v option="$previous" '$1 == option && $2 ~ /\|/ { print $2 }' |
            tr '|' '\n' | grep '^[a-z]')
    elif ((COMP_CWORD == 2)); then
        words=$("$weft" list 2>/dev/null | awk '{ print $1 }' | grep -E '^[[:alnum:]][[:alnum:]_./-]*$')
    fi
    COMPREPLY=()
    for choice in $words; do [[ $choice == "$word"* ]] && COMPREPLY+=("$choice"); done
    return 0
}
complete -o default -F _weft weft
